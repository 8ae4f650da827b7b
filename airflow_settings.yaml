# Read by Astronomer's `astro dev` commands, not by Airflow. Keep secrets out of this file: give the
# connections their logins in Airflow's UI or a secrets backend.
airflow:
  connections:
    - conn_id: modelkiln_s3
      conn_type: aws
      conn_extra:
        region_name: us-east-1
    # Its password is the Hugging Face token.
    - conn_id: modelkiln_huggingface
      conn_type: generic
      conn_host: huggingface.co
    - conn_id: kubernetes_default
      conn_type: kubernetes
  pools:
    # This file cannot say that deferred tasks keep their slots. Afterwards, run:
    #   airflow pools import deploy/pools.json
    - pool_name: modelkiln_gpus
      pool_slot: 2
      pool_description: GPUs in use by modelkiln's builds
  # modelkiln's settings are KILN_ environment variables, so that parsing a DAG asks no database.
  variables: []
