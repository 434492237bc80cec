"""What the tests' S3 servers share. Each is on loopback, and its clients are given keys."""

from obstore.store import S3Store

KEY, SECRET = "store-key", "hush-7d20aa"
URL = "s3://models/team"


class Bucket:
    def __init__(self, port):
        self.env = {
            "AWS_ENDPOINT": f"http://127.0.0.1:{port}",
            "AWS_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
        }
        self.client = S3Store.from_url(
            f"{URL}/model-store",
            config={name.lower(): value for name, value in self.env.items()},
            client_options={"allow_http": True},
            retry_config={"max_retries": 0},
        )

    def sizes(self):
        return {one["path"]: one["size"] for one in self.client.list().collect()}
