# Does an objective of our own add to the paper's? The drawn scenes and their recipes come with the package.
extends: scenes
tasks: [referring, vqa]
rows:
  with-mirror:
    against: full
    pretrain:
      objectives: {itm: 2, mlm: 2, mrfr: 1, mrc_kl: 1, mirror: 1}
      wra_weight: 0.1
      joint_masking: false
