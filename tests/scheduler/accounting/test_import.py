"""Histories from CodeCarbon and eco2AI."""

import pytest

ONE, TWO = "0a0a0a0a-0000-4000-8000-000000000001", "0a0a0a0a-0000-4000-8000-000000000002"
HEADER = (
    "timestamp,project_name,run_id,duration,emissions,gpu_energy,energy_consumed,country_iso_code"
)
FLUSHED = f"2025-03-13T11:00:00,vision,{ONE},3600.5,0.25,0.5,1.0,FRA"
ENDED = f"2025-03-13T12:00:00,vision,{ONE},7200.0,0.5,1.5,2.0,FRA"
BRIEF = f"2025-03-14T09:00:10,nlp,{TWO},10.0,1.5e-05,0.0,3e-05,FRA"
CODECARBON = "\n".join([HEADER, FLUSHED, ENDED, BRIEF, ""])
ECO2AI = """id,project_name,experiment_description,epoch,start_time,duration(s),\
power_consumption(kWh),CO2_emissions(kg),GPU_name,region/country
7,p,gelu,"epoch: 1, loss: 0.5",2025-03-13 10:00:00,60,0.25,0.1,A100 2 device(s),DE/Bavaria
7,p,gelu,"epoch: 2, loss: 0.4",2025-03-13 10:01:00,30,0.5,0.2,A100 2 device(s),DE/Bavaria
"""


def brought_in(lab, text, *options, encoding="utf-8"):
    (lab.root / "history.csv").write_bytes(text.encode(encoding))
    return lab.json("import", "history.csv", *options)


def runs(lab):
    keys = "duration_s", "energy_kwh", "co2_g"
    return [
        (
            job["name"],
            job["region"],
            job["started_at"][:19],
            pytest.approx([job["actual"][k] for k in keys]),
        )
        for job in lab.json("report")["jobs"]
    ]


def semicolons(text):
    return text.replace(",", ";").replace(".", ",")


def reversed_columns(text):
    return "\n".join(",".join(reversed(line.split(","))) for line in text.splitlines())


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CODECARBON, "utf-8"),
        (CODECARBON.replace("2025-03-13T12:00:00", "45729.5"), "utf-8"),
        (semicolons(CODECARBON).replace("\n", "\r\n"), "utf-8-sig"),
        (CODECARBON.replace(",", "\t"), "utf-16"),
        ("My runs\n\n" + reversed_columns(CODECARBON) + "\n,,,\n", "cp1252"),
        (CODECARBON.replace(HEADER, HEADER.replace("_", " ").title()), "utf-8"),
        (
            CODECARBON.replace("2025-03-13T", "13/03/2025 ").replace("2025-03-14T", "14/03/2025 "),
            "utf-8",
        ),
        (f"{HEADER}\n{ENDED}\n" + reversed_columns(f"{HEADER}\n{BRIEF}\n{FLUSHED}"), "utf-8"),
        (CODECARBON + "2025-03-15T09:00:00,torn,3,10.0,0.5,0.0,3", "utf-8"),
    ],
)
def test_a_history_reads_the_same_however_it_was_saved(lab, text, encoding):
    assert brought_in(lab, text, encoding=encoding)["added"] == 2
    assert runs(lab) == [
        ("vision", "FR", "2025-03-13T10:00:00", [7200, 2, 500]),
        ("nlp", "FR", "2025-03-14T09:00:00", [10, 3e-5, 0.015]),
    ]
    assert brought_in(lab, CODECARBON)["known"] == 2


def test_eco2ais_epochs_add_up_to_one_run(lab):
    brought_in(lab, ECO2AI + ECO2AI, "--timezone=Europe/Berlin")
    assert runs(lab) == [("gelu", "DE", "2025-03-13T09:00:00", [90, 0.75, 300])]
    job = lab.json("report", 1)
    assert (job["actual"]["work"]["epochs"], job["actual"]["gpu_hours"]) == (2, pytest.approx(0.05))
    assert job["saved_co2_g"] is job["actual"]["cpu_s"] is None
    assert "imported" in lab("report", 1, "--html=page.html", "--format=text")


def test_a_run_that_went_on_is_updated_and_a_wrong_zone_can_be_corrected(lab):
    brought_in(lab, f"{HEADER}\n{FLUSHED}")
    assert brought_in(lab, f"{HEADER}\n{ENDED}")["updated"] == 1
    assert brought_in(lab, f"{HEADER}\n{FLUSHED}")["known"] == 1
    assert brought_in(lab, f"{HEADER}\n{ENDED}", "--timezone=+02:00")["updated"] == 1
    assert runs(lab) == [("vision", "FR", "2025-03-13T08:00:00", [7200, 2, 500])]


def test_our_own_export_adds_nothing(lab):
    lab.job()
    brought_in(lab, ECO2AI)
    counts = brought_in(lab, lab("report", "--format=codecarbon"))
    assert (counts["added"], counts["known"]) == (0, 2)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a,b\n1,2", "neither CodeCarbon's columns nor eco2AI's"),
        (CODECARBON.replace("emissions", "other"), "has no column emissions"),
        (CODECARBON.replace("3e-05", "-1"), "line 4: '-1' is not a number"),
        (CODECARBON.replace("nlp", "n,l"), "line 4 has more cells"),
        (f"{HEADER}\n{ENDED.replace('2025-03-13T', '01/02/2025 ')}", "--dates day-first"),
        (f"{semicolons(HEADER)}\n2025-03-13 12:00;p;1;7,200;1;1;1;FRA", "--decimal point or comma"),
    ],
)
def test_a_doubtful_file_is_refused_whole(lab, text, words):
    (lab.root / "history.csv").write_text(text)
    assert words in lab("import", "history.csv", status=2)
    assert runs(lab) == []


def test_the_tools_real_files(lab, shared_data):
    files = sorted((shared_data / "peer-exports").glob("*.csv"))
    assert lab("import", *files) == "Imported 2 runs.\n"
    assert lab("import", *files) == "Imported 0 runs; 2 already on record.\n"
    totals = lab.json("report")["totals"]
    assert totals["energy_kwh"] == pytest.approx(4.2358929e-07 + 0.00085380259)
    assert totals["co2_g"] == pytest.approx(1.39636e-04 + 0.28388509)


FULL = (
    "timestamp,project_name,run_id,experiment_id,duration,emissions,cpu_energy,gpu_energy,"
    "ram_energy,energy_consumed,country_iso_code,region,os,cpu_model,gpu_count,gpu_model,"
    "ram_total_size,tracking_mode,on_cloud,pue"
)
WHOLE = (
    f"2025-03-13T11:00:00,p,{ONE},e,3600,0.04,0.09,0,0.01,0.1,DEU,,Linux,Chip,2,A,16,machine,N,1.2"
)
SECOND = f"2025-03-13T13:00:00,p,{TWO},,3600,0.08,0.19,0,0.01,0.2,DEU,,Linux,Chip,,,16,machine,N,1"


@pytest.mark.parametrize(
    "damaged",
    [
        SECOND.replace("Chip,,,", "Chip,"),
        SECOND.replace("Chip,,,", "Chip,") + ",,",
        SECOND.replace(",,,", ",").replace(",,", ","),
        SECOND.replace("Chip", "Chip, 8 cores, fast"),
        SECOND.replace("Chip,,", "Chip,[0 1],").replace("N,1", "N,high"),
        SECOND.replace(",0.19,", ",#REF!,"),
    ],
)
def test_damage_in_other_columns_costs_no_run(lab, damaged):
    said = brought_in(lab, f"{FULL}\n{WHOLE}\n{damaged}\n")
    totals = lab.json("report")["totals"]
    assert [totals[key] for key in ("runs", "energy_kwh", "co2_g")] == pytest.approx([2, 0.3, 120])
    assert totals["gpu_hours"] == 2
    assert any("line 3 of" in note for note in said["notes"])


def test_a_row_whose_figures_have_moved_is_left_out_aloud(lab):
    said = brought_in(lab, f"{FULL}\n{WHOLE}\n{SECOND.replace(',0.08,', ',')}\n")
    assert said["added"] == 1
    assert any(note.startswith("Left out") and "line 3 of" in note for note in said["notes"])


def test_a_stated_zone_and_unit_are_obeyed(lab):
    header = HEADER.replace("timestamp", "timestamp (UTC+2)").replace("emissions", "emissions (g)")
    brought_in(lab, f"{header}\n{ENDED}")
    assert runs(lab) == [("vision", "FR", "2025-03-13T08:00:00", [7200, 2, 0.5])]


TASKS = f"""task_name,{HEADER}
load,2025-03-13T10:30:00,vision,{ONE},1800,0.1,0.1,0.4,FRA
train,2025-03-13T12:00:00,vision,{ONE},5400,0.4,1.4,1.6,FRA
"""


@pytest.mark.parametrize("calls", [["a b"], ["b a"], ["a", "b"], ["b", "a"], ["a", "b a", "a"]])
def test_a_run_and_its_tasks_count_once(lab, calls):
    (lab.root / "a").write_text(TASKS)
    (lab.root / "b").write_text(f"{HEADER}\n{ENDED}\n")
    for files in calls:
        lab("import", *files.split())
    assert runs(lab) == [("vision", "FR", "2025-03-13T10:00:00", [7200, 2, 500])]


def test_tasks_alone_are_runs(lab):
    assert brought_in(lab, TASKS)["added"] == 2


def test_epochs_in_two_files_or_beside_their_total_count_once(lab):
    header, first, second = ECO2AI.splitlines()
    (lab.root / "a").write_text(f"{header}\n{first}\n")
    (lab.root / "b").write_text(f"{header}\n{second}\n{first}\n")
    total = "7,p,gelu,N/A,2025-03-13 10:00:00,90,0.75,0.3,A100 2 device(s),DE/Bavaria"
    (lab.root / "c").write_text(f"{header}\n{total}\n")
    for files in "a b", "a b c":
        lab("import", *files.split(), "--user=ada")
        assert runs(lab) == [("gelu", "DE", "2025-03-13T10:00:00", [90, 0.75, 300])]


@pytest.mark.parametrize("order", [(1, 2, 2, 1), (2, 1, 1, 2)])
def test_epochs_may_come_in_separate_imports(lab, order):
    lines = ECO2AI.splitlines()
    for n in order:
        brought_in(lab, f"{lines[0]}\n{lines[n]}\n")
    assert brought_in(lab, ECO2AI)["known"] == 1
    assert runs(lab) == [("gelu", "DE", "2025-03-13T10:00:00", [90, 0.75, 300])]


def test_a_copy_without_ids_adds_nothing(lab):
    brought_in(lab, CODECARBON)
    without = f"{HEADER}\n{ENDED}\n".replace("run_id,", "").replace(f"{ONE},", "")
    assert brought_in(lab, without)["known"] == 1


def test_an_unclosed_quote_imports_nothing(lab):
    (lab.root / "a").write_text(CODECARBON.replace("FRA", '"FRA', 1))
    assert "line 2: a quote opens here" in lab("import", "a", status=2)
    assert runs(lab) == []


def test_earlier_totals_of_a_run_are_accounted_for(lab):
    assert (
        "Rows that were merged with another of the same run: 1."
        in brought_in(lab, CODECARBON)["notes"]
    )
