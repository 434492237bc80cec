"""Vector code on the host: the emitter, and the loads, stores and tiles that schedules share."""
