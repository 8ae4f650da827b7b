# Airflow with modelkiln's DAGs, plugin and package. Builds run in Dockerfile.worker's image.
# BASE needs Python 3.11 or later with pip, and may already have Airflow 3.3.
ARG BASE=astrocrpublic.azurecr.io/runtime:3.3-1
FROM ${BASE}

USER root
WORKDIR /opt/modelkiln
# An empty package brings the dependencies, so that this layer outlasts changes to the source.
COPY pyproject.toml requirements.txt ./
RUN mkdir -p src/modelkiln && touch README.md LICENSE \
    && echo '__version__ = "0"' > src/modelkiln/__init__.py \
    && pip install --no-cache-dir --requirement requirements.txt ".[airflow]" \
    && pip uninstall --yes modelkiln
COPY README.md LICENSE ./
COPY src src
RUN pip install --no-cache-dir --no-deps .

ENV AIRFLOW_HOME=/usr/local/airflow
WORKDIR ${AIRFLOW_HOME}
COPY dags dags
COPY plugins plugins
COPY include include
RUN chown -R 50000:0 .
# Airflow's user, in Astronomer's images and in Apache's.
USER 50000
