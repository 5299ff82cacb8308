"""`ringdance launch`: keeps a run going while ranks and hosts come and go.

The supervisor runs on the launching host, and starts horovodrun once for each attempt. It reaches
the other hosts through ssh, where it runs the agent. Nothing here imports torch.
"""
