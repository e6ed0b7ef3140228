class GenerationExecutorWorker:
    """Only the shapes that hooks look for."""

    def _enqueue_request(self, request):
        raise NotImplementedError

    def _engine_response_callback(self, response):
        return response
