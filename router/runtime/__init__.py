"""What the daemon and the agent both need: tasks, logs, files, HTTP and MQTT."""
