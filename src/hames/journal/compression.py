"""A large event is stored compressed. The result is a stored format, and so is the dictionary that it depends on.

Most of such an event is a model call's record, whose keys and boilerplate the dictionary holds. A small event stays
plain JSON, since compressing it would cost more time than its few bytes are worth.
"""

import zlib

from hames.journal.values import JsonObject, decode

SMALLEST_COMPRESSED_BYTES = 384
_LEVEL = 3
_WINDOW_BITS = 13  # With this and the memory level, setting up the compressor costs little.
_MEMORY_LEVEL = 5
_HEADER = (_WINDOW_BITS - 8) << 4 | zlib.DEFLATED  # No JSON value begins with this byte.

_DICTIONARY = (
    rb'{"error":{"code":"","message":"","path":"","details":{"cache_read_tokens":"cache_write_tokens":'
    rb'"reasoning_tokens":"output_schema":{"type":"object","properties":{"type":"string"},"required":["temperature":'
    rb'"max_tokens":"quirks":["output_mode":"schema","problems":[],"defence":"none","secrets":{"detail":{"'
    rb"\"type\":\"message\",\"content\":[{\"type\":\"text\",\"text\":\"\"},{\"type\":\"tool_use\",\"input\":{"
    rb"\"stop_reason\":\"end_turn\",\"input_tokens\":\"output_tokens\":\"cache_read_input_tokens\":0,"
    rb"\"refusal\":null,\"annotations\":[]},\"logprobs\":null,\"prompt_tokens_details\":{\"cached_tokens\":0,"
    rb"\"audio_tokens\":0},\"completion_tokens_details\":{\"reasoning_tokens\":0,\"system_fingerprint\":\"fp_"
    rb'{"type":"model","took":0.0,"request":{"model":"default"},"output":{"message":{"role":"assistant","content":"",'
    rb'"tool_calls":[{"id":"call_","name":"","args":{"}}]},"stop_reason":"tool_calls","usage":{"input_tokens":'
    rb',"output_tokens":,"usd":null},"model":"default"},"detail":{"attempts":[{"request_id":"req_","entry":"default",'
    rb'"provider":"openai","model":"","url":"https://api.openai.com/v1/chat/completions","request":{"model":"",'
    rb'"messages":null,"tools":null},"status":200,"raw_reply":"{\"id\": \"chatcmpl-\", \"object\": '
    rb"\"chat.completion\", \"created\": 17, \"model\": \"\", \"choices\": [{\"index\": 0, \"finish_reason\": "
    rb"\"tool_calls\", \"message\": {\"role\": \"assistant\", \"content\": null, \"tool_calls\": [{\"id\": \"call_"
    rb"\", \"type\": \"function\", \"function\": {\"name\": \"\", \"arguments\": \"{\\\"}\"}}]}}], \"usage\": "
    rb'{\"prompt_tokens\": , \"completion_tokens\": , \"total_tokens\": }}","took":0.0,"spans":{"messages":[0,],'
    rb'"tools":[0,1]},"stop_reason":"stop","usage":{"input_tokens":}}],"context":{"budget":,"used":,"parts":{'
    rb'"instructions":,"backbone":0,"tools":,"recent":,"recalled":0,"summaries":0},"blocks":{"shown":,"left_out":0,'
    rb'"archived":0}}},"usage":{"$blobs":{"request.messages":["",[{"role":"user","content":""},"request.tools":["'
    rb'"detail.tools":["detail.sent":["{"role":"assistant","content":null,"tool_calls":[{"id":"call_","type":'
    rb'"function","function":{"name":"","arguments":"{\"}"}}]},{"role":"tool","content":"","tool_call_id":"call_'
)


def compress_event(body: bytes) -> bytes:
    if len(body) < SMALLEST_COMPRESSED_BYTES:
        return body
    compressor = zlib.compressobj(_LEVEL, zlib.DEFLATED, _WINDOW_BITS, _MEMORY_LEVEL, zdict=_DICTIONARY)
    return compressor.compress(body) + compressor.flush()


def decompress_event(stored: bytes) -> bytes:
    return zlib.decompressobj(zdict=_DICTIONARY).decompress(stored) if stored[0] == _HEADER else stored


def decode_event(stored: bytes) -> JsonObject:
    data: JsonObject = decode(decompress_event(stored))
    return data
