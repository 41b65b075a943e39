import trpc

from ..scripted_engine import ScriptedEngine


class EmbeddingEngine(ScriptedEngine):
    @trpc.endpoint
    def embed(self, texts):
        return [[len(text), 0.5] for text in texts]
