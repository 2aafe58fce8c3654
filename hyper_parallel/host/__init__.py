"""Work that the host does for offloaded parameters, beside the device's.

`worker.py` has the thread, `jobs.py` what runs on it, and `guards.py` how a tensor waits for its
job. The rest are the work: casts for upload, norms, clipping's scaling and optimizers' updates.
"""
