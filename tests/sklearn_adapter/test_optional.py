"""The package needs none of its optional libraries, and names the extra of one that is missing."""

import subprocess
import sys

SCRIPT = """
import sys

OPTIONAL = "dask joblib matplotlib pandas peft polars sklearn torch transformers".split()
from leverage import *
import leverage as lv

model = lv.ridge([[0.0], [1.0], [2.0]], [1.0, 3.0, 4.0])
sweep = lv.split(model, [0]).sweep([0.1])
print(sorted(set(OPTIONAL) & set(sys.modules)), hasattr(lv, "other"))

sys.modules.update(dict.fromkeys(OPTIONAL))
for call in (
    lambda: lv.from_sklearn(None, None, None),
    lambda: lv.to_sklearn(model),
    lambda: lv.GroupRidgeCV,
    lambda: lv.from_torch(None, None, loss="squared"),
    lambda: lv.plot(sweep),
    sweep.to_frame,
):
    try:
        call()
    except ImportError as error:
        print(str(error).split()[-2])
"""


def test_no_optional_library_is_loaded_and_each_names_its_extra():
    first, *extras = subprocess.check_output([sys.executable, "-c", SCRIPT], text=True).splitlines()
    assert first == "[] False"
    assert extras == ["[sklearn]"] * 3 + ["[torch]", "[plot]", "[pandas]"]
