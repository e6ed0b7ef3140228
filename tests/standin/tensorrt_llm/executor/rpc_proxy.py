from tensorrt_llm.executor.rpc_worker import RpcWorker

__all__ = ["RpcWorker"]
