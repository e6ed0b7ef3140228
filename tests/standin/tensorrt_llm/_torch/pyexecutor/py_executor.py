class PyExecutor:
    """Only the shapes that hooks look for. The scripted engine has no scheduler."""

    def _schedule(self):
        raise NotImplementedError

    def _try_cancel_request(self, request):
        raise NotImplementedError

    def _fetch_and_enqueue_requests(self, waiting_queue, total_num_active_requests):
        raise NotImplementedError
