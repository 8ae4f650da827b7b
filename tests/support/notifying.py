"""An Airflow notifier that writes to a file."""

NOTIFIER = """
import pathlib
from airflow.sdk import BaseNotifier

class ToFile(BaseNotifier):
    template_fields = ("text",)

    def __init__(self, path, text):
        super().__init__()
        self.path, self.text = path, text

    def notify(self, context):
        pathlib.Path(self.path).write_text(self.text)
"""
