"""The code blocks of docs/offline.md."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "offline.md"


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE.read_text(), re.MULTILINE | re.DOTALL)
