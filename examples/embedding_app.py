"""A FastAPI app over a pool of embedders, which batch the requests that arrive together.

uvicorn examples.embedding_app:app
curl 127.0.0.1:8000/embed --json '{"text": "What drove the first trains?"}'

It needs fastapi, uvicorn, torch and transformers. Only the members import torch.
"""

import logging
from contextlib import asynccontextmanager
from typing import Annotated

import anyio
from fastapi import Body, FastAPI, Request, Response
from fastapi.responses import JSONResponse

import trpc


class Embedder:
    def __init__(self, model="sentence-transformers/all-MiniLM-L6-v2"):
        from transformers import AutoModel, AutoTokenizer

        self._tokenizer = AutoTokenizer.from_pretrained(model)
        self._model = AutoModel.from_pretrained(model).requires_grad_(False)

    @trpc.batched(max_size=32)
    def embed(self, texts: list[str]) -> list[list[float]]:
        """A unit vector. Only a text's first 256 tokens count, as in training."""
        inputs = self._tokenizer(
            texts, padding=True, truncation=True, max_length=256, return_tensors="pt"
        )
        states = self._model(**inputs).last_hidden_state
        sums = (states * inputs["attention_mask"].unsqueeze(-1)).sum(dim=1)
        return (sums / sums.norm(dim=1, keepdim=True)).tolist()


@asynccontextmanager
async def lifespan(app):
    # Embedding twice does no harm, so a call whose member dies may run again on another.
    async with trpc.pool(Embedder, size=2, idempotent=["embed"]) as embedder:
        yield {"embedder": embedder}


app = FastAPI(lifespan=lifespan)


async def unless_disconnected(request, call):
    """FastAPI lets a handler run on when its caller hangs up. This cancels the call instead."""

    async def cancel_on_disconnect():
        while (await request.receive())["type"] != "http.disconnect":
            pass
        tasks.cancel_scope.cancel()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(cancel_on_disconnect)
        try:
            return {"embedding": await call}
        except (trpc.RPCConnectionLost, trpc.RPCOverloaded) as error:
            return JSONResponse({"detail": str(error)}, status_code=503)
        finally:
            tasks.cancel_scope.cancel()
    logging.getLogger("uvicorn").info("the caller hung up, and its call was cancelled")
    return Response(status_code=499)


@app.post("/embed")
async def embed(request: Request, text: Annotated[str, Body(embed=True, max_length=10_000)]):
    return await unless_disconnected(request, request.state.embedder.embed(text))


@app.get("/members")
async def members(request: Request):
    return [
        {"pid": member.pid, "address": member.address, "state": member.state}
        for member in trpc.members(request.state.embedder)
    ]
