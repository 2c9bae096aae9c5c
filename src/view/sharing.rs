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
        (Object::Attachment(attachment), Object::Attachment(other)) => {
            Arc::make_mut(attachment).status.publish_context.share_with(&other.status.publish_context);
        }
        _ => {}
    }
}
