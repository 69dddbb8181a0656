"""Reading an env: what it returns, and what that means at an episode boundary.

Each module imports only from those above it:

    spaces       action masks, actions for the env, and envs of other packages
    conversion   brings values to their spaces, or refuses them
    info         reads keys out of infos, in each of their forms
    modes        finds a vector env's autoreset mode, and knows Gymnasium's faults
    dialect      where each kind of vector env puts the parts of a step
    ale          the same for Atari
    decoder      what a vector step means: endings, filler and final observations

A lane is one env of a vector env. Filler is the step that a next-step env spends on a reset.
"""
