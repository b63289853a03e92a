"""Call one function in a new process: python -m tests.bench.worker MODULE FUNCTION JSON_KWARGS

MODULE is a module of tests.bench. The return value is printed as JSON after `RESULT_PREFIX`.
"""

import importlib
import json
import sys

RESULT_PREFIX = "RESULT "

if __name__ == "__main__":
    module_name, function_name, kwargs_json = sys.argv[1:]
    function = getattr(importlib.import_module(f"tests.bench.{module_name}"), function_name)
    print(RESULT_PREFIX + json.dumps(function(**json.loads(kwargs_json))))
