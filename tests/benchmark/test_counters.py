"""Reading Nsight Compute's table."""

from dataclasses import replace

import pytest

from matmul_book import figures
from matmul_book.authoring import counters
from matmul_book.authoring.studies import STUDIES
from matmul_book.authoring.studies.causes import report_rows
from matmul_book.benchmark import results
from matmul_book.errors import Unavailable

REPORT = """==PROF== Connected
"ID","Kernel Name","time","bytes"
"","","ns","byte"
"0","kernel_entry","1,200","n/a"
"1","kernel_entry","300","n/a"
"2","void elementwise<4, FillFunctor<float>>()","9","n/a"
"3","another","7.5","n/a"
"4","void elementwise<4, FillFunctor<float>>()","9","n/a"
"""


def test_kernels_are_grouped_by_case():
    assert counters.parse(REPORT, ["time"]) == [[{"time": 1200}, {"time": 300}], [{"time": 7.5}]]
    assert counters.parse("==ERROR== no permission", ["time"]) == []


@pytest.mark.parametrize("metric", ["bytes", "unheard_of"])
def test_a_missing_counter_is_named(metric):
    with pytest.raises(Unavailable, match=f"ncu has no {metric} for this card"):
        counters.parse(REPORT, ["time", metric])


def test_with_no_ncu_the_profile_says_that_it_was_not_measured(monkeypatch, capsys):
    monkeypatch.setenv("PATH", "")
    found = replace(results.load(), studies={"profile": STUDIES["profile"].measure([])})
    assert "ncu) was not found" in capsys.readouterr().out
    assert figures.profile(found).alt == "Not measured."


def test_a_report_keeps_its_tables_and_the_mainloops_waits():
    details = """    Section: Occupancy
    ------------ ----------- ------------
    Metric Name  Metric Unit Metric Value
    ------------ ----------- ------------
    Some Share             %        12.50
    Some Count                      1,024
    ------------ ----------- ------------

    OPT   Advice.
"""
    source = """"Kernel Name","kernel_entry",
"Source","# Samples","Instructions Executed"
"  BAR.SYNC 0x0","500","1"
"  SYNCS.TRYWAIT P1","0","32"
"@!P1  BRA 0x7f00","499","32"
"  IADD3 R1","1","32"
"  HGMMA R24","0","32"
"""
    assert [[*row.values()] for row in report_rows(details, source)] == [
        ["Occupancy", "Some Share", "%", "12.50"],
        ["Occupancy", "Some Count", "", "1,024"],
        ["Source", "SYNCS.TRYWAIT P1", 0],
        ["Source", "@!P1 BRA ...", 0.499],
        ["Source", "HGMMA R24", 0],
    ]
