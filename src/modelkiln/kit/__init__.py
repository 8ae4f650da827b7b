"""A folder that tests our CUDA libraries on any GPU, with only Python, numpy and a driver.

`write`, `models` and `kernels` make it. The other modules run in it.
"""

CONTENTS = "kit.json"
