"""`ringdance launch`: keeps a run going while ranks and hosts come and go.

The supervisor runs on the launching host, and starts horovodrun once for each attempt. It reaches
the other hosts through ssh, where it runs the agent. Nothing here imports torch.

An attempt is one start of the ranks, and its team the hosts that take part. The agent's tasks are
to guard a host's ranks, to survey its copy of the run, and to send or receive a copy.
"""
