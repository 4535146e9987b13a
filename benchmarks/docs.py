"""Fills the tables of docs/performance.md, and draws its chart, from benchmarks/results.json.

A table stands between `<!-- VIEW RUN SUITE... -->` and `<!-- end -->`.
"""

from collections.abc import Mapping
import pathlib
import re

from benchmarks import chart, report, results

PAGE = pathlib.Path(__file__).parents[1] / "docs/performance.md"
_BLOCK = re.compile(
  r"(<!-- (table|summary|fast_summary|losses|machine) (.*?) -->\n).*?(<!-- end -->)", re.DOTALL
)


def filled(page: str, runs: Mapping[str, results.Run]) -> str:
  def fill(block: re.Match[str]) -> str:
    start, view, arguments, end = block.groups()
    name, *suites = arguments.split()
    members = [result for suite in suites for result in runs[name].suites[suite]]
    text = f"{runs[name].machine}." if view == "machine" else getattr(report, view)(members)
    return f"{start}{text}\n{end}"

  return _BLOCK.sub(fill, page)


def main() -> None:
  runs = results.load(results.RECORDED)
  PAGE.write_text(filled(PAGE.read_text("utf-8"), runs), "utf-8")
  run = runs["oldest"]
  shown = [*run.suites["layers"], *run.suites["networks"]]
  chart.draw(shown, run.machine, PAGE.with_name("speedup.png"))


if __name__ == "__main__":
  main()
