from support.stores import rig_on_each_store as rig_on_each_store
