# The dataset's classes. To merge classes, list the members, as in +classes.merge.person=[pedestrian,people].
merge: {}
