"""What the report on one job says."""

from collections.abc import Callable, Sequence

from ecosched.formats import units
from ecosched.formats.times import clock
from ecosched.reports.figures import rates
from ecosched.reports.figures.account import Account
from ecosched.reports.figures.view import JobView, figures, without_rounding
from ecosched.reports.sections import sites
from ecosched.reports.sections.labels import noun
from ecosched.reports.sections.sources import caveats, grid_line
from ecosched.reports.sections.wording import UNKNOWN, Section, Table, bound, percent, shown, signed
from ecosched.scheduler.accounting.samples import Epochs
from ecosched.scheduler.jobs.job import Kind, State
from ecosched.scheduler.jobs.records import Estimate, Usage

WALL_NOTE = (
    "Energy counts the CPU, GPU and RAM, times the PUE. A wall meter reads more: the power supply, "
    "fans, disks and network are left out."
)
_EPOCH_ROWS = 6


def usage_line(usage: Usage) -> str:
    co2 = shown(usage.co2_g, units.mass)
    return f"{units.duration(usage.duration_s)}, {units.energy(usage.energy_kwh)}, {co2} CO2"


def comparison_table(view: JobView) -> Table:
    every = figures(view)
    columns = {"": [figure.label for figure in every]}
    if view.job.estimate or not view.actual:
        columns["Predicted"] = [
            bound(view.job.estimate) + shown(figure.predicted, figure.as_text) for figure in every
        ]
    if any(figure.bounds for figure in every) and not bound(view.job.estimate):
        columns["Range"] = [
            " to ".join(map(f.as_text, f.bounds)) if f.bounds else UNKNOWN for f in every
        ]
    actual = "Actual (partial)" if view.actual and view.partial else "Actual"
    actual = "All attempts" if view.whole != view.actual else actual
    columns[actual] = [shown(figure.actual, figure.as_text) for figure in every]
    if view.error_pct():
        columns["Error"] = [shown(figure.error_pct, percent) for figure in every]
    rows = [list(row) for row in zip(*columns.values(), strict=True)]
    return Table(list(columns), rows, may_wrap=2 if "Range" in columns else 0)


def _run(account: Account) -> Section:
    view, facts = account.view, []
    job, actual = view.job, view.actual
    if job.state == State.DONE and view.partial:
        facts.append(("Ended", job.reason))
    if job.spec.project:
        facts.append(("Project", job.spec.project))
    facts += sites.facts(job)
    if actual:
        facts.append(("Started", clock(actual.started_at, "%a %d %b %Y %H:%M:%S %Z")))
        if actual.paused_s:
            drawn = f", drawing {units.energy(actual.paused_energy_kwh)} of its energy"
            facts.append(
                ("Paused", units.duration(actual.paused_s) + drawn * bool(actual.paused_energy_kwh))
            )
        peaks = {"RAM": actual.peak_memory_bytes, "GPU memory": actual.peak_gpu_memory_bytes}
        if known := [f"{units.size(size)} {name}" for name, size in peaks.items() if size]:
            facts.append(("Peak", ", ".join(known)))
        if view.gpu_hours:
            facts.append(("GPU time", f"{units.number(view.gpu_hours)} GPU-hours"))
    elif job.planned_start and job.state != State.DONE:
        facts.append(("Planned", clock(job.planned_start, "%a %d %b %Y %H:%M %Z")))
    facts += prospect_facts(view)
    facts += [("Pilot", usage_line(job.pilot))] if job.pilot else []
    facts += [("Earlier", usage_line(usage)) for usage in job.earlier_runs]
    if (cost := account.cost) and cost.total is not None:
        money = account.rates.money
        shares = f" ({money(cost.electricity)} for electricity)" if cost.electricity else ""
        facts.append(("Cost", money(cost.total) + shares * bool(cost.gpus)))
    if sci := account.rates.sci(view):
        facts.append(("SCI", account.rates.sci_text(sci)))
    if actual and actual.co2_g:
        facts.append(("Equal to", rates.equivalents_text(actual.co2_g)))
    return Section("run", "The run" if actual else "The job", facts=facts)


def ranged(
    of: Estimate, value: float, bounds: tuple[float, float], as_text: Callable[[float], str]
) -> str:
    if words := bound(of):
        return words + as_text(value)
    low, high = map(as_text, bounds)
    return as_text(value) if low == high else f"{as_text(value)} ({low} to {high})"


def prospect_facts(view: JobView) -> list[tuple[str, str]]:
    ahead, facts = view.prospect, []
    if ahead and ahead.progress:
        about = bound(ahead.estimate or view.job.estimate) or "about "
        left = f", {about}{units.duration(ahead.left_s)} left" if ahead.left_s else ""
        facts.append(("Progress", ahead.progress.describe() + left))
    if ahead and (now := ahead.estimate):
        duration = ranged(now, now.duration_s, now.duration_range_s, units.duration)
        energy = ranged(now, now.energy_kwh, now.energy_range_kwh, units.energy)
        facts.append(("Expected", f"{duration} in all, {energy}"))
    return facts


def _error(account: Account) -> Section:
    if not (split := account.error_split) or not account.view.actual:
        return Section("error", "")
    noise_g = 1e-6 * (account.view.actual.co2_g or 0)

    def grams(value: float | None) -> str:
        return "unknown" if value is None else _signed_mass(value, noise_g)

    rows = [["Energy", "what it used, against the estimate", grams(split.energy)]]
    if split.timing is None:
        rows.append(["Intensity", "timing and the grid's forecast", grams(split.intensity)])
    else:
        where = "when and where" if sites.baseline(account.view.job) else "the hours"
        rows.append(["Timing", f"{where} it ran, against the plan", grams(split.timing)])
        heard = split.grid_forecast is not None
        how = "what the grid did, against its forecast" if heard else "the grid was not observed"
        if account.view.job.source.kind in ("file", "constant"):
            how = "your figures priced both"
        rows.append(["Grid forecast", how, grams(split.grid_forecast)])
    rows.append(["Total", "predicted less actual", grams(split.total)])
    return Section("error", "The CO2 error, by cause", Table(["Cause", "", "CO2"], rows, 1, 2))


def _signed_mass(grams: float, noise_g: float) -> str:
    return signed(0.0 if abs(grams) <= noise_g else grams, units.mass)


def saving_caveat(views: Sequence[JobView]) -> str:
    """To follow a saving. Starting at submission was no option for a job with --after."""
    specs = [view.job.spec for view in views if view.job.spec.after]
    if not specs:
        return ""
    if views[1:]:
        which = units.counted(len(specs), "job")
        return f"; {which} used --after, so part of this may be chance"
    share = "this is chance" if specs[0].now else "part of this may be chance"
    return f"; {share}, since --after sets its earliest start"


def saving_line(view: JobView) -> str | None:
    saved_g, run_now_g = view.saved_co2_g, view.run_now_co2_g
    if saved_g is None or run_now_g is None or view.job.kind in (Kind.FOREGROUND, Kind.TRACKED):
        return None
    saved_g = without_rounding(saved_g, run_now_g)
    share = f" ({saved_g / run_now_g:.1%})" if run_now_g else ""
    if view.actual and view.partial:  # or a crash would look like a large saving
        share = " (partial: only for the part that ran)"
    costs = {
        "the pilot": view.job.pilot,
        "pauses": view.actual and view.actual.paused_energy_kwh,
        "the transfer": view.moving_cost_g,
    }
    net = " and ".join(name for name, cost in costs.items() if cost)
    when = "at submission" if view.actual else "now"
    when = "at its tick" if view.job.kind == Kind.SCHEDULE else when
    when += sites.baseline(view.job)
    text = f"{units.mass(saved_g)}{share} against starting {when} ({units.mass(run_now_g)})"
    text += f", net of {net}" * bool(net) + sites.saving_split([view])
    return text + saving_caveat([view])


def _saving(account: Account, brief: bool) -> Section:
    view, saving, line = account.view, account.saving, saving_line(account.view)
    if not (saving and line):
        return Section("saving", "")
    at_once_g, table, remarks = view.run_now_co2_g or 0, None, []
    net_g = without_rounding(saving.net, at_once_g)
    costs: dict[str, float | None] = {
        "Pilot": saving.pilot,
        "Pauses": saving.pauses,
        "Transfer": saving.transfer,
    }
    if not brief:
        run = "The run" + " and its pauses" * (saving.pauses is None)
        rows = [[f"Started at once{sites.baseline(view.job)}", units.mass(at_once_g)]]
        costs = {run: at_once_g - saving.shifted, **costs}
        rows += [[name, units.mass(-grams)] for name, grams in costs.items() if grams]
        rows.append(["Saved", units.mass(net_g)])
        table = Table(["", "CO2"], rows)
    if net_g < 0:
        emits = "emitted" if view.actual else "is predicted to emit"
        remarks.append(f"It {emits} {units.mass(-net_g)} more than starting at once would.")
    label = "CO2 saved" if view.actual else "Predicted"
    return Section("saving", "The saving", table, [(label, line)], remarks)


def epoch_label(epochs: Epochs) -> str:
    return str(epochs.last) if epochs.count == 1 else f"{epochs.first}-{epochs.last}"


def _epochs(account: Account) -> Section:
    groups, actual = account.grouped_epochs(_EPOCH_ROWS), account.view.actual
    if not (groups and actual):
        return Section("epochs", "")
    rows = [
        [
            epoch_label(each),
            units.duration(each.duration_s / each.count),
            units.energy(each.energy_kwh / each.count),
            shown(each.co2_g and each.co2_g / each.count, units.mass),
        ]
        for each in groups
    ]
    remark = "The first includes the start-up."
    rest_kwh = actual.energy_kwh - sum(each.energy_kwh for each in groups)
    if rest_kwh > 0.005 * actual.energy_kwh:
        remark += f" A further {units.energy(rest_kwh)} went on pauses or after the last epoch."
    table = Table(["Epoch", "Time each", "Energy each", "CO2 each"], rows)
    return Section("epochs", "Energy by epoch", table, remarks=[remark])


def _components(view: JobView) -> Section:
    actual, facts = view.actual, []
    for name, part in actual.components.items() if actual else ():
        how = f"{part.method} ({part.detail})" if part.detail else part.method
        whole_kwh = actual.energy_kwh if actual else 0
        share = f" ({part.energy_kwh / whole_kwh:.1%})" if whole_kwh else ""
        facts.append((name.upper(), f"{units.energy(part.energy_kwh)}{share}, {how}"))
    return Section("components", "Energy by component", facts=facts)


def _sources(view: JobView, brief: bool) -> Section:
    job = view.job
    facts = [("Estimate", job.estimate.basis)] if job.estimate and not brief else []
    facts.append(("Grid", f"{grid_line(job.source)}; PUE {job.pue:g}"))
    cleaned = view.actual and view.folder and not view.folder.run().samples_file.exists()
    remarks = [*view.notes, *caveats(job.source), WALL_NOTE] if view.actual else view.notes
    if cleaned:
        remarks.append("Its samples were removed, and with them its power and epochs over time.")
    return Section("sources", "Where the figures come from", facts=facts, remarks=remarks)


def title(view: JobView) -> str:
    job = view.job
    if job.kind == Kind.ESTIMATE:
        return f"Estimate for {units.spelled_out(job.name)}" if job.spec.command else "Estimate"
    return f"{noun(job)} {job.id}, {units.spelled_out(job.name)}: {view.status}"


def sections(account: Account, brief: bool = False) -> list[Section]:
    """`brief` is for the end of a run, where the job's own output matters more."""
    view = account.view
    heading = "Predicted and actual" if view.job.estimate else "What it used"
    sign = ["An error below zero means that the prediction was too low."]
    remarks = sign if view.error_pct() and not brief else []
    found = [Section("figures", heading, comparison_table(view), remarks=remarks), _run(account)]
    found += [_saving(account, brief)] + ([] if brief else [_error(account)])
    found += [_components(view)] + ([] if brief else [_epochs(account)])
    found += [_sources(view, brief), Section("warnings", "Warnings", remarks=view.warnings)]
    return [section for section in found if section]
