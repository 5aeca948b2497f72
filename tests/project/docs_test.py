"""Runs the programs in the manual, and checks its links.

A block fenced as `python` is a whole program. One fenced as `py` quotes an example, which has
tests of its own. tests/backend/torchft_test.py runs the one in recovery.md.
"""

import pathlib
import re
import runpy
import subprocess
import sys
import tempfile

from absl.testing import absltest, parameterized

import jtcoll

ROOT = pathlib.Path(__file__).resolve().parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


def blocks(language):
    for page in PAGES:
        found = re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)
        for number, code in enumerate(found):
            yield f"_{page.stem.replace('-', '_')}_{number}", code


def lines_of(code):
    return "\n".join(line.strip() for line in code.splitlines())


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings}


def run_as_a_rank(_, path):
    jtcoll.shutdown()  # The program starts its own world.
    runpy.run_path(path, run_name="__main__")


class DocsTest(parameterized.TestCase):
    @parameterized.named_parameters(blocks("python"))
    def test_program(self, code):
        path = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory())) / "program.py"
        path.write_text(code)
        if "__main__" in code:
            subprocess.run([sys.executable, path], check=True, timeout=300)
        elif "torch.distributed" in code and "init_from_jax" not in code:  # It must need no JAX.
            command = [sys.executable, "-m", "jtcoll", "run", "-n", "2", path]
            subprocess.run(command, check=True, timeout=300)
        else:  # Forked ranks spare each program the seconds that importing takes.
            jtcoll.spawn(run_as_a_rank, (str(path),), nproc_per_node=2, timeout=120)

    def test_fragments_quote_an_example(self):
        examples = [lines_of(path.read_text()) for path in ROOT.glob("examples/*.py")]
        for name, code in blocks("py"):
            if not name.startswith("_recovery"):
                pieces = lines_of(code).split("\n...\n")
                self.assertTrue(any(all(p in text for p in pieces) for text in examples), name)

    def test_links_lead_somewhere(self):
        for page in PAGES:
            for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
                target = page.parent / file if file else page
                self.assertTrue(target.exists(), f"{page.name} links to {file}")
                if anchor:
                    self.assertIn(anchor, anchors(target), page.name)

    def test_readme_lists_every_page(self):
        readme = (ROOT / "README.md").read_text()
        for page in ROOT.glob("docs/*.md"):
            self.assertIn(f"(docs/{page.name})", readme)


if __name__ == "__main__":
    absltest.main()
