"""Runs the examples in the README, the manual and the docstrings."""

import ast
from collections.abc import Iterator
import dataclasses
import pathlib
import re

from absl.testing import absltest, parameterized
import jax
import jax.numpy as jnp

import im2jax
from tests.support.pages import run_doctest, run_page

ROOT = pathlib.Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
REFERENCE = [ROOT / "docs/reference.md", *ROOT.glob("docs/reference/*.md")]
SOURCES = [path for path in sorted(ROOT.glob("im2jax/**/*.py")) if ">>>" in path.read_text("utf-8")]


def docstrings(path: pathlib.Path) -> Iterator[tuple[str, int]]:
  """Each string that stands alone as a statement, so attributes' too, and the lines before it."""
  for node in ast.walk(ast.parse(path.read_text("utf-8"))):
    match node:
      case ast.Expr(ast.Constant(str(text))):
        yield text, node.lineno - 1


def anchors(page: pathlib.Path) -> set[str]:
  text = page.read_text("utf-8")
  headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
  slugs = {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
  return slugs | {*re.findall(r'<a id="(.*?)"', text)}


class DocsTest(parameterized.TestCase):
  @parameterized.named_parameters((f"_{path.stem}", path) for path in PAGES)
  def test_page(self, path):
    run_page(path.read_text("utf-8"), str(path))

  @parameterized.named_parameters(
    ("_" + "_".join(path.relative_to(ROOT).with_suffix("").parts), path) for path in SOURCES
  )
  def test_docstrings(self, path):
    examples = [(text, line) for text, line in docstrings(path) if ">>>" in text]
    self.assertNotEmpty(examples, "An example is outside every docstring.")
    for text, line in examples:
      run_doctest(text, {"jax": jax, "jnp": jnp, "im2jax": im2jax}, str(path), line)

  @parameterized.parameters(
    "```python\nassert n == 3\n```",
    "```python\n>>> n\n3\n```",
    "- In a list:\n\n  ```python\n  assert n == 3\n  ```",
  )
  def test_a_wrong_example_fails(self, block):
    run_page(f"```python\n>>> n = 3\n```\n\n{block}\n", "page.md")
    with self.assertRaises(AssertionError):
      run_page(f"```python\nn = 2\n```\n\n{block}\n", "page.md")

  def test_links_lead_somewhere(self):
    for page in (*PAGES, ROOT / "CONTRIBUTING.md"):
      for path, anchor in re.findall(r"\]\(([\w./]*)(?:#([\w-]+))?\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        self.assertTrue(target.exists(), f"{page.name} links to {path}")
        if anchor:
          self.assertIn(anchor, anchors(target), f"{page.name} links to {path}")

  def test_the_reference_keeps_its_released_anchors(self):
    released = (
      "options fast-math onednn tuning transforms rewrite enable explain decompose keep_memory "
      "convolutions bare-arrays conv_general_dilated pooling patches resize im2jaxndimage "
      "numbers-in-filters column-tensors im2jaxlinalg im2jaxtosa numbers bad-input"
    )
    self.assertContainsSubset(released.split(), anchors(ROOT / "docs/reference.md"))

  def test_the_reference_has_every_public_name(self):
    text = "".join(path.read_text("utf-8") for path in REFERENCE)
    documented = set(re.findall(r"`(\w+)(?:\[_q\])?`", text))
    documented |= {f"{name}_q" for name in re.findall(r"`(\w+)\[_q\]`", text)}
    fields = [field.name for field in dataclasses.fields(im2jax.Record)]
    names = {
      *im2jax.__all__,
      *im2jax.linalg.__all__,
      *im2jax.tosa.__all__,
      *im2jax.ndimage.__all__,
      *fields,
    }
    self.assertEmpty(names - documented)


if __name__ == "__main__":
  absltest.main()
