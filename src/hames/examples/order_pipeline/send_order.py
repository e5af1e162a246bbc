"""Sends an order as a shop's front end would, signed as Standard Webhooks are: python send_order.py ORDER [COUNTRY]."""

import base64
import hmac
import json
import os
import sys
import time
import urllib.parse
import urllib.request

SERVER = os.environ.get("HAMES_URL", "http://127.0.0.1:8700")
SECRET = os.environ.get("ORDER_WEBHOOK_SECRET", "demo")  # It is base64, after an optional `whsec_`.


def signed(order: str, country: str = "SE") -> tuple[dict[str, str], bytes]:
    """The headers and the body of a delivery. Its id is the order's, so sending it again starts nothing new."""
    data = {"order": order, "customer": "kim", "item": "kettle", "country": country}
    body, timestamp = json.dumps({"type": "order.placed", "data": data}).encode(), str(int(time.time()))
    id, key = urllib.parse.quote(order), base64.b64decode(SECRET.removeprefix("whsec_"))
    signature = base64.b64encode(hmac.digest(key, f"{id}.{timestamp}.".encode() + body, "sha256")).decode()
    return {"webhook-id": id, "webhook-timestamp": timestamp, "webhook-signature": f"v1,{signature}"}, body


if __name__ == "__main__":
    headers, body = signed(*sys.argv[1:])
    with urllib.request.urlopen(urllib.request.Request(f"{SERVER}/v1/webhooks/checkout", body, headers)) as reply:
        print(reply.read().decode())
