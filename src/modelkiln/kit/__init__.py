"""A folder that tests our CUDA libraries on any GPU, with only Python, numpy and a driver.

`write`, `models` and `linears` make it. `run`, `checks` and `timing` run in it.
"""

CONTENTS = "kit.json"
