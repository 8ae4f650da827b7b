# Airflow with modelkiln's DAGs, plugin and package. Builds run in Dockerfile.worker's image.
# BASE needs Python 3.11 or later with pip, and may already have Airflow 3.3.
ARG BASE=astrocrpublic.azurecr.io/runtime:3.3-1
FROM ${BASE}

USER root
COPY pyproject.toml README.md LICENSE requirements.txt /opt/modelkiln/
COPY src /opt/modelkiln/src
RUN pip install --no-cache-dir --requirement /opt/modelkiln/requirements.txt "/opt/modelkiln[airflow]"

ENV AIRFLOW_HOME=/usr/local/airflow
WORKDIR ${AIRFLOW_HOME}
COPY dags dags
COPY plugins plugins
COPY include include
RUN chown -R 50000:0 .
# Airflow's user, in Astronomer's images and in Apache's.
USER 50000
