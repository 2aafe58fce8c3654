"""moto's S3 server on the loopback, and the only settings by which a test can reach a store."""

import contextlib
import os
import subprocess
import sys

_SERVER = """
import logging, sys
from moto.server import ThreadedMotoServer

logging.getLogger("werkzeug").setLevel(logging.ERROR)
server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
server.start()
print(server.get_host_and_port()[1], flush=True)
sys.stdin.read()  # until whoever started us is gone
"""
SECRET = "not/a+real-secret"


def settings(endpoint):
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "no_proxy": "127.0.0.1",
    }


@contextlib.contextmanager
def object_store():
    """Yields the environment in which `s3://bucket` is an empty bucket there."""
    import boto3

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    environment = os.environ | settings("http://127.0.0.1:9")
    with subprocess.Popen([sys.executable, "-c", _SERVER], env=environment, **pipes) as server:
        try:
            endpoint = f"http://127.0.0.1:{int(server.stdout.readline())}"
            keys = {"aws_access_key_id": "testing", "aws_secret_access_key": SECRET}
            client = boto3.client("s3", "us-east-1", endpoint_url=endpoint, **keys)
            client.create_bucket(Bucket="bucket")
            yield settings(endpoint)
        finally:
            server.kill()
