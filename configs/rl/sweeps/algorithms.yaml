# The paper's first figure: six algorithms on four tasks. It needs --objects, a checkout of HACMan.
tasks: [all-6d, all-translation, cube-6d, cube-translation]
algorithms: [hacman, hybriddiff-td3, hybridcon-td3, hysac, diff-hysac, con-hysac]
splits: [unseen_instance_thick, unseen_class_thick]
