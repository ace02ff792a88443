"""The OpenAI API and the operational endpoints, over HTTP."""
