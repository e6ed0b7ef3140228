"""The model's entry in Codex's catalogue. Codex offers `apply_patch` only to a model whose entry asks for it."""

from typing import Any

CODEX_MODELS = "/harmony/codex-models"

# Codex takes no entry without instructions, and uses them in place of its own.
_INSTRUCTIONS = """\
You are a coding agent in Codex, a terminal program. You work in the user's project with the tools below.

Keep going until the task is done, and do not guess: read the files that you need first. Follow any AGENTS.md that \
covers a file you change. Keep changes small and in the style of the code around them. Never undo changes that you \
did not make, and do not commit or run destructive commands unless the user asks. Check your work with the project's \
tests where it has them.

Run commands with `exec_command`. Search with `rg`, and read long files in parts.

Change files with the `apply_patch` tool, not through the shell. Paths are relative to the working directory. In an \
update, each line starts with a space (unchanged), `-` (removed) or `+` (added). Give about three unchanged lines \
around each change, exactly as the file has them.

*** Begin Patch
*** Update File: shop/price.py
@@ def total(items):
     prices = [item.price for item in items]
-    return max(prices)
+    return sum(prices)
*** Add File: shop/README.md
+Prices are in cents.
*** Delete File: shop/old_price.py
*** End Patch

When you finish, say briefly what you changed, what you checked, and what is left."""
_LONGEST_RESULT = 10_000  # tokens; Codex's own limit on a tool result
_EFFORTS = {"low": "Short reasoning", "medium": "Some reasoning", "high": "Long reasoning"}


def longest_result(context: int | None) -> int:
    """The most tokens that one tool result should have.

    An agent must be able to take in one more result, and still have room to sum up its history.
    """
    return min(context // 8, _LONGEST_RESULT) if context else _LONGEST_RESULT


def codex_entry(name: str, context: int | None) -> dict[str, Any]:
    return {
        "slug": name,
        "display_name": name,
        "base_instructions": _INSTRUCTIONS,
        "apply_patch_tool_type": "freeform",
        "shell_type": "unified_exec",
        "context_window": context,
        "input_modalities": ["text"],
        "supported_reasoning_levels": [{"effort": effort, "description": text} for effort, text in _EFFORTS.items()],
        "truncation_policy": {"mode": "tokens", "limit": longest_result(context)},
        "support_verbosity": False,
        "experimental_supported_tools": [],
        "supported_in_api": True,
        "visibility": "list",
        "priority": 0,
    }
