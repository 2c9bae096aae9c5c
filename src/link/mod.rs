//! Both ends of the agent's link.
