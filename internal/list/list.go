// Package list is a doubly linked list whose nodes live inside the elements,
// so that moving a message from list to list allocates nothing.
package list

import "iter"

// Node is embedded in an element. It is in at most one List at a time.
type Node[T any] struct {
	prev, next *Node[T]
	owner      *T
}

// List holds elements in order. The zero List is empty.
type List[T any] struct {
	head, tail *Node[T]
	length     int
}

// Len returns the number of elements.
func (l *List[T]) Len() int { return l.length }

// Front returns the first element, or nil.
func (l *List[T]) Front() *T {
	if l.head == nil {
		return nil
	}
	return l.head.owner
}

// Back returns the last element, or nil.
func (l *List[T]) Back() *T {
	if l.tail == nil {
		return nil
	}
	return l.tail.owner
}

// PushBack appends owner, whose node is n.
func (l *List[T]) PushBack(n *Node[T], owner *T) { l.insert(n, owner, l.tail, nil) }

// PushFront prepends owner, whose node is n.
func (l *List[T]) PushFront(n *Node[T], owner *T) { l.insert(n, owner, nil, l.head) }

func (l *List[T]) insert(n *Node[T], owner *T, prev, next *Node[T]) {
	n.owner = owner
	l.join(prev, n)
	l.join(n, next)
	l.length++
}

// Remove takes out n, which must be in the list.
func (l *List[T]) Remove(n *Node[T]) {
	l.join(n.prev, n.next)
	n.prev, n.next = nil, nil
	l.length--
}

// join makes b follow a, where nil stands for an end of the list.
func (l *List[T]) join(a, b *Node[T]) {
	if a == nil {
		l.head = b
	} else {
		a.next = b
	}
	if b == nil {
		l.tail = a
	} else {
		b.prev = a
	}
}

// All yields the elements in order. The loop may remove the current one.
func (l *List[T]) All() iter.Seq[*T] {
	return func(yield func(*T) bool) {
		for n := l.head; n != nil; {
			next := n.next
			if !yield(n.owner) {
				return
			}
			n = next
		}
	}
}
