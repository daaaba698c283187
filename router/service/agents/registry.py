"""What the daemon publishes for its agents, and the latest report of each."""

from time import time

from router.protocol.agents import PublishedNetwork
from router.runtime.validator import Validator
from router.service.agents.health import Reported, restraints_of
from router.service.publishing.publisher import Publisher
from router.service.state.durable import DurableRouter


class AgentRegistry:
    def __init__(self, durable: DurableRouter, publisher: Publisher, validator: Validator) -> None:
        self._durable, self._publisher, self._validator = durable, publisher, validator
        self.reports: dict[str, Reported] = {}
        self.network_version = ""

    def receive_report(self, node: str, payload: bytes) -> None:
        report = self._validator.report(node, payload)
        if report and (name := self._durable.whole_network.node(report.node)):
            self.reports[name] = Reported(report, time())

    def publish_network(self) -> None:
        network = self._durable.whole_network
        self.reports = {k: v for k, v in self.reports.items() if k in network.agent_nodes}
        if network.agent_nodes:
            published = PublishedNetwork.of(network.description)
            self.network_version = published.version
            self._publisher.send_retained(self._publisher.topics.network, published)

    def publish_orders(self) -> None:
        if self._durable.whole_network.agent_nodes:
            restraints = restraints_of(self._durable.view.engine)
            self._publisher.send_retained(self._publisher.topics.restraints, restraints)

    def topic_filters(self) -> set[str]:
        has_agents = self._durable.whole_network.agent_nodes
        return {self._publisher.topics.every("agents")} if has_agents else set()

    def retained_topics(self) -> list[str]:
        nodes = self._durable.whole_network.agent_nodes
        return [self._publisher.topics.of("agents", node) for node in nodes]
