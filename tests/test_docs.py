import re
import runpy

import pytest

from support import hosts
from trtllm_harmony_fix.launch.recipes import bundled_names, load_recipe

ROOT = hosts.TESTS.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")), *sorted(hosts.TESTS.glob("*/README.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_tables_are_current_and_links_lead_somewhere(page):
    text = page.read_text(encoding="utf-8")
    assert runpy.run_path(str(ROOT / "scripts" / "write_doc_tables.py"))["up_to_date"](page) == text
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8").lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings], anchor


def test_the_recipes_page_lists_each_and_its_example_loads(tmp_path):
    text = (ROOT / "docs" / "recipes.md").read_text(encoding="utf-8")
    assert all(f"| `{name}` |" in text for name in bundled_names())
    (tmp_path / "recipe.yml").write_text(re.search(r"```yaml\n(.*?)```", text, re.DOTALL)[1])
    (tmp_path / "options.yml").touch()
    assert load_recipe(str(tmp_path)).settings == {"reasoning_effort": "medium"}
