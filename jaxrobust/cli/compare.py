"""`jaxrobust compare`."""

import json

from jaxrobust.cli import options
from jaxrobust.report.comparison import comparison, comparison_report


def run(command: options.Compare) -> None:
    found = comparison(command.audits)
    report = comparison_report(found)
    if command.out is not None:
        report.save(command.out, overwrite=command.overwrite)
    print(json.dumps(found) if command.json else report)
