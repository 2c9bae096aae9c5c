//! Records of one job have much in common. Each is stored whole, and in memory they share what is equal.

use std::sync::Arc;

use crate::api::Object;

/// Makes `object` share the memory of whatever it has in common with `other`.
pub fn share(object: &mut Object, other: &Object) {
    object.metadata_mut().share_with(other.metadata());
    match (object, other) {
        (Object::Allocation(allocation), Object::Allocation(other)) => {
            let allocation = Arc::make_mut(allocation);
            allocation.status.ports.share_with(&other.status.ports);
            if Arc::ptr_eq(&allocation.spec.tasks, &other.spec.tasks) || allocation.spec.tasks == other.spec.tasks {
                allocation.spec.tasks = other.spec.tasks.clone();
            }
        }
        (Object::Volume(volume), Object::Volume(other)) => {
            let volume = Arc::make_mut(volume);
            volume.spec.share_with(&other.spec);
            volume.status.context.share_with(&other.status.context);
            volume.status.topology.share_with(&other.status.topology);
        }
        (Object::Attachment(attachment), Object::Attachment(other)) => {
            Arc::make_mut(attachment).status.publish_context.share_with(&other.status.publish_context);
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use crate::api::{Allocation, Attachment, Volume};

    /// A few bytes more would move a record into the allocator's next size class, which is up to a quarter larger.
    #[test]
    fn the_most_numerous_records_stay_within_their_size_classes() {
        let with_counts = [size_of::<Allocation>(), size_of::<Attachment>(), size_of::<Volume>()].map(|size| size + 16);
        assert!(with_counts.iter().zip([384, 448, 512]).all(|(size, class)| *size <= class), "{with_counts:?}");
    }
}
