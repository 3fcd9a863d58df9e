"""A paragraph and a table for a paper, under the front matter of a Hugging Face model card."""

import json
import re
from decimal import Decimal

from ecosched import __version__
from ecosched.errors import InputError
from ecosched.formats import units
from ecosched.reports.figures import rates, summary
from ecosched.reports.figures.summary import Summary
from ecosched.reports.sections import many_jobs, one_job, sources
from ecosched.reports.sections.wording import Table, counted

_MARKUP = re.compile(r"[\\`*_{}\[\]<>|~&$#!@]|:(?=//)|(?<=www)\.")
_MOST_ROWS = 100


def _plain(text: str) -> str:
    return _MARKUP.sub(lambda match: f"\\{match[0]}", units.spelled_out(text))


def _table(table: Table) -> str:
    rule = ["---" if n < table.numbers_from else "---:" for n in range(len(table.header))]
    header, *rows = ([_plain(cell) for cell in row] for row in (table.header, *table.rows))
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *rows))


def _hardware(book: Summary) -> str:
    kinds = {(view.job.cpus, view.gpus): None for view in book.ran}
    sizes = [f"{cpus} x CPU" + f", {gpus} x GPU" * bool(gpus) for cpus, gpus in sorted(kinds)]
    return "; ".join(sizes[:5] + ["others"] * bool(sizes[5:]))


def _front_matter(book: Summary) -> str:
    places = dict.fromkeys(filter(None, (view.job.source.region_name for view in book.ran)))
    methods = many_jobs.methods_line(book.ran)
    texts = {
        "source": f"ecosched {__version__}" + f" (energy: {methods})" * bool(methods),
        "geographical_location": "; ".join(places),
        "hardware_used": _hardware(book),
    }
    # In grams, and never as 1e-07, which YAML would read as text.
    grams = Decimal(f"{book.totals['co2_g']:.9g}")
    lines = [
        f"  {key}: {json.dumps(units.spelled_out(text), ensure_ascii=False)}"
        for key, text in texts.items()
        if text
    ]
    return "\n".join(["---", "co2_eq_emissions:", f"  emissions: {grams:f}", *lines, "---"])


def _sentences(book: Summary) -> list[str]:
    total, views = book.totals, book.ran
    alone = views[0] if len(views) == 1 else None
    subject = f'The run "{alone.job.name}"' if alone else f"The {len(views):,} runs"
    gpus = f" ({units.number(total['gpu_hours'])} GPU-hours)" if total["gpu_hours"] else ""
    found = [
        f"{subject} took {units.duration(total['duration_s'])}{gpus}, used "
        f"{units.energy(total['energy_kwh'])} at a PUE of {many_jobs.pue_line(views)}, and emitted "
        f"{units.mass(total['co2_g'])} of CO2: {rates.equivalents_text(total['co2_g'])}."
    ]
    if partial := sum(view.partial for view in views):
        found.append(f"The figures of {counted(partial, 'run')} are partial.")
    if saving := one_job.saving_line(alone) if alone else many_jobs.saving_line(book):
        lost = ", so it added emissions" * saving.startswith("-")
        found.append(f"Scheduling saved {saving}{lost}.")
    if total["overhead_co2_g"]:
        further = units.mass(total["overhead_co2_g"])
        found.append(f"Pilots and earlier attempts emitted a further {further}.")
    if book.sci:
        found.append(f"The {'' if alone else 'mean '}SCI score is {book.rates.sci_text(book.sci)}.")
    if methods := many_jobs.methods_line(views):
        found.append(f"Energy was recorded with ecosched {__version__}: {methods}.")
    grids = [sources.grid_line(alone.job.source)] if alone else many_jobs.grid_lines(views)
    found.append(f"Grid intensity: {'; '.join(grids)}.")
    return found + many_jobs.source_remarks(views)


def text(book: Summary) -> str:
    if not summary.adds_up(book.views):
        raise InputError(
            "These jobs have no total CO2: marginal and average figures do not add up.",
            "Choose jobs of one kind, by id or with the filters.",
        )
    if book.totals["co2_g"] is None:
        raise InputError("No emissions are on record for that yet.", "Choose a job that has run.")
    if len(book.ran) == 1:
        table = one_job.comparison_table(book.ran[0])
    elif len(book.ran) > _MOST_ROWS or book.asked_by:
        table = many_jobs.trend_table(book)
    else:
        table = many_jobs.jobs_table(book.ran)
    paragraph = _plain(" ".join(_sentences(book)))
    return f"{_front_matter(book)}\n\n## Energy and emissions\n\n{paragraph}\n\n{_table(table)}\n"
