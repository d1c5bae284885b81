"""Puts a question to the server on a loopback port with the official client, and prints JSON."""

import json
import sys

import openai

port, question = sys.argv[1:]
client = openai.OpenAI(
    base_url=f"http://127.0.0.1:{port}/v1",
    api_key="none",
    max_retries=0,
    # A proxy that the environment names cannot be reached from the tests' network.
    http_client=openai.DefaultHttpxClient(trust_env=False),
)
try:
    (model,) = client.models.list()
    messages = [{"role": "user", "content": question}]
    answer = client.chat.completions.create(
        model=model.id, messages=messages, temperature=0, max_tokens=16
    )
    print(json.dumps({"model": answer.model, "text": answer.choices[0].message.content}))
except openai.APIConnectionError:
    print(json.dumps(None))
