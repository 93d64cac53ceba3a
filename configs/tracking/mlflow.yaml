# Mirror the run in MLflow: tracking=mlflow tracking.uri=http://127.0.0.1:5000
kind: mlflow
