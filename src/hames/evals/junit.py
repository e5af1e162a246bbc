"""Writes an eval's results as JUnit XML, which CI systems show as tests: a suite a variant, and a test a run."""

import re
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from hames.errors import UsageError
from hames.evals.results import EvalReport, Result

# XML has no way to write these characters, not even as references.
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def clear_junit(file: Path) -> None:
    """Call this first, so that a bad path costs no tokens, and an eval that stops leaves no earlier report behind."""
    _save(file, "<testsuites/>\n")


def write_junit(file: Path, report: EvalReport) -> None:
    root = Element("testsuites", _totals(report["results"]), name=report["name"])
    for variant in report["variants"]:
        results = [result for result in report["results"] if result["variant"] == variant["label"]]
        suite = SubElement(
            root, "testsuite", _totals(results), name=variant["label"], timestamp=report["created_at"][:19]
        )
        suite.extend([_test(result, report["repeats"]) for result in results])
    indent(root)
    text = _NOT_XML.sub(lambda found: f"\\u{ord(found[0]):04x}", tostring(root, encoding="unicode"))
    _save(file, f'<?xml version="1.0" encoding="UTF-8"?>\n{text}\n')


def _totals(results: list[Result]) -> dict[str, str]:
    failures, took_s = sum(not each["passed"] for each in results), sum(each["took_s"] or 0 for each in results)
    return {"tests": str(len(results)), "failures": str(failures), "errors": "0", "time": f"{took_s:.3f}"}


def _test(result: Result, repeats: int) -> Element:
    name = result["case"] + (f" (repeat {result['repeat']})" if repeats > 1 else "")
    test = Element("testcase", classname=result["variant"], name=name, time=f"{result['took_s'] or 0:.3f}")
    if not result["passed"]:
        runs = [f"hames show {run}" for run in result.get("turns", [result["run"]])]
        failure = SubElement(test, "failure", message="; ".join(result["reasons"]))
        failure.text = "\n".join([*result["reasons"], f"input: {result.get('input', '')}", *runs])
    return test


def _save(file: Path, text: str) -> None:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text, "utf-8")
    except OSError as error:
        raise UsageError(f"cannot write {file}: {error.strerror}") from None
