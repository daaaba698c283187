# Three shops, each with fibre to two hubs and LTE for when that fails. Calls go to head office,
# and the internet is reached through either hub.
nodes:
  # `address` is where a node's links end, and `prefixes` is what lies behind it.
  hq: {address: 100.64.0.1, prefixes: [10.1.0.0/24, "fd10:1::/64"]}
  dc: {address: 100.64.0.2, prefixes: [10.2.0.0/24, "fd10:2::/64"]}
  # No shop carries another's traffic.
  leeds: {address: 100.64.0.11, prefixes: [10.11.0.0/24], transit: false}
  york: {address: 100.64.0.12, prefixes: [10.12.0.0/24], transit: false}
  hull: {address: 100.64.0.13, prefixes: [10.13.0.0/24], transit: false}

links:
  - {src: hq, dst: dc, id: backbone}
  - {src: leeds, dst: hq, id: fibre}
  - {src: leeds, dst: dc, id: fibre}
  - {src: york, dst: hq, id: fibre}
  # This one is paid for by the gigabyte, so it must be 15 ms faster to be chosen.
  - {src: york, dst: dc, id: fibre, extra_ms: 15}
  - {src: hull, dst: hq, id: fibre}
  # LTE carries nothing while there is any other way. It has its own addresses: shop, then hub.
  - {src: leeds, dst: dc, id: lte, last_resort: true, addresses: [172.16.11.1, 172.16.11.2]}
  - {src: york, dst: dc, id: lte, last_resort: true, addresses: [172.16.12.1, 172.16.12.2]}
  - {src: hull, dst: dc, id: lte, last_resort: true, addresses: [172.16.13.1, 172.16.13.2]}

flows:
  # Every site to every other, named <src>-<dst>.
  - {src: "*", dst: "*"}
  # A flow that is written out replaces the pattern's. Replication must never run up an LTE bill.
  - {name: hq-dc, src: hq, dst: dc, mode: split, avoid_links: [lte]}
  # Packets marked EF take the path that is best for a call, each way: calls-<src>-<dst>.
  - {name: calls, src: "*", dst: hq, class: voice, dscp: [ef]}
  - {name: calls, src: hq, dst: "*", class: voice, dscp: [ef]}
  # Either hub will do for the internet: internet-<src>.
  - {name: internet, src: "*", dst: [hq, dc], prefixes: [0.0.0.0/0]}
