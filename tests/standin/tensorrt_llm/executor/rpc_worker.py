from tensorrt_llm.executor.base_worker import BaseWorker


class RpcWorker(BaseWorker):
    @staticmethod
    def main_task(limit):
        RpcWorker(limit).setup_engine()
