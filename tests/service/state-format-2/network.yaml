interval: 0.1
links:
  - {src: a, dst: b}
  - {src: b, dst: z}
  - {src: a, dst: c}
  - {src: c, dst: z}
  - {src: a, dst: z, id: x}
  - {src: a, dst: z, id: y}
  - {src: a, dst: z, id: lossy}
  - {src: a, dst: z, id: dead}
flows:
  - {name: auto, src: a, dst: z}
  - {name: ofw, src: a, dst: z, learner: ofw}
  - {name: ogd, src: a, dst: z, learner: ogd}
  - {name: hedge, src: a, dst: z, learner: hedge}
  - {name: split, src: a, dst: z, mode: split}
  - {name: back, src: z, dst: a, max_hops: 2}
  - {name: pinned, src: a, dst: z}
