"""Plans, builds and publishes. It knows nothing of Airflow."""
