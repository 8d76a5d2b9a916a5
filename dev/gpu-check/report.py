"""Writes each result out as it arrives, so that a run which is cut short has lost nothing."""

import json
import sys
import threading
from pathlib import Path


class Report:
    """The terminal, and three files in a folder if one is given. They are added to, never replaced."""

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder
        self.lock = threading.Lock()
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / "report.txt").touch()

    def _add(self, name: str, text: str) -> None:
        try:
            if self.folder:
                with self.lock, (self.folder / name).open("a", encoding="utf-8") as file:
                    file.write(text)
        except OSError as error:
            print(f"gpu-check: {error}. The check goes on", file=sys.stderr)

    def say(self, text: str = "", end: str = "\n") -> None:
        self._add("report.txt", text + end)
        print(text + end, end="", flush=True)

    def record(self, **figures: object) -> None:
        """All that a run measured, of which the report shows a part."""
        self._add("figures.jsonl", json.dumps(figures) + "\n")

    def keep_messages(self, command: str, text: str) -> None:
        """What a process wrote to standard error."""
        if text:
            self._add("messages.txt", f"== {command}\n{text}\n")
