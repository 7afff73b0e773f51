from bin.reference import FOLDER, pages
from pytest_lemans.bench.json_schema import SCHEMA_FILE, schema_text

FOLDER.mkdir(exist_ok=True)
for path, text in (pages() | {SCHEMA_FILE: schema_text()}).items():
    path.write_text(text, encoding="utf-8")
