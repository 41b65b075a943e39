"""What the front ends for other people's protocols share: OpenAI's API, and NVIDIA Dynamo."""
