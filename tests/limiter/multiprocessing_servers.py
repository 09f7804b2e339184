"""Starts one single-process server per `START_METHOD:PORT` argument through `multiprocessing`, like vLLM."""

import multiprocessing
import sys

import uvicorn

if __name__ == "__main__":
    processes = []
    for argument in sys.argv[1:]:
        start_method, port = argument.split(":")
        options = {"app": "tests.limiter.app:app", "host": "127.0.0.1", "port": int(port)}
        processes.append(
            multiprocessing.get_context(start_method).Process(target=uvicorn.run, kwargs=options)
        )
        processes[-1].start()
    for process in processes:
        process.join()
