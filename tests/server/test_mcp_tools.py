import pytest

from hames.errors import UsageError
from hames.server.mcp_tools import _as_turn


def test_a_mistake_that_lies_in_no_one_argument_is_a_usage_error():
    with pytest.raises(UsageError, match="valid string"):
        _as_turn({"message": "hi", "\ud800": 1})
