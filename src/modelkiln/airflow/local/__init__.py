"""An Airflow of our own, for `kiln run` and `kiln ui`."""
